-- Which worker should get a job: the one that has cached most of its prompt, if waiting for it
-- beats a prefill, and else the least busy one. See common/protocol/prefixes.py for the hashes.

-- A worker with a free slot takes a job within milliseconds, unless it is frozen.
local FREE_SLOT_SECONDS = 0.5

local function load_of(worker) return call('SCARD', rq_key('worker_executions', worker)) end
local function hashes_of(id) return call('HGET', rq_key('job', id), PREFIX_HASHES_FIELD) or '' end
local function length_of(hash) return hash and tonumber(string.match(hash, '^%d+')) or 0 end

-- Counts the `hashes` that a worker has, by bisection: with a prefix it has all shorter ones.
local function depth_at(worker, hashes)
  local low, high = 0, #hashes
  while low < high do
    local middle = math.ceil((low + high) / 2)
    local is_cached = call('SISMEMBER', key('prefix_hashes', worker), hashes[middle]) == 1
    if is_cached then low = middle else high = middle - 1 end
  end
  return low
end

-- Whether a running request has this prefix. If so, it is worth caching on more workers.
local function is_in_use(worker, hash)
  for _, id in ipairs(ids_leased_to(worker)) do
    local has_it = string.find(hashes_of(id), hash, 1, true)
    if has_it and not call('HGET', key('request', id), 'cancelled') then return true end
  end
  return false
end

-- How long a job may wait for `holder`, behind `promised` others, to save `saving` s of prefill.
local function longest_wait_for(holder, promised, saving)
  local fields = call('HMGET', key('report', holder), 'capacity', 'turnover')
  local free_slots = number(fields[1]) - load_of(holder) - promised
  if free_slots > 0 then return math.min(saving, FREE_SLOT_SECONDS) end
  return number(fields[1]) > 0 and (1 - free_slots) * number(fields[2]) < saving and saving or 0
end

-- The worker that runs the first choice of a request with n > 1. It prefills once for all choices.
local function worker_of_first_choice(request)
  local first = request.family and load(request.family)
  return first and first.state == 'running' and is_alive(first.worker) and first.worker
end

-- How much longer a job should wait for `holder`.
local function seconds_for(request, holder, promised, saved_tokens)
  local wait = longest_wait_for(holder, promised[holder] or 0, saved_tokens * args.token_seconds)
  local left = (request.passed_at or now) + wait - now
  if left > 0 then
    if not request.passed_at then save(request, {passed_at = now}) end
    promised[holder] = (promised[holder] or 0) + 1
  end
  return left
end

-- Returns how much longer `worker` should leave a job to one of `peers` (0 or less to take it), and
-- whether the reason is a cached prefix, in which case later jobs may pass it.
-- `promised` counts, for each peer, the jobs ahead that are left to it.
local function seconds_to_leave(request, worker, peers, promised)
  local sibling = #peers > 0 and worker_of_first_choice(request)
  if #peers == 0 or sibling == worker then return 0 end
  if sibling then return seconds_for(request, sibling, promised, request.prompt_tokens), true end
  local hashes = {}
  for hash in string.gmatch(hashes_of(request.id), '%S+') do hashes[#hashes + 1] = hash end
  local ours, our_load = depth_at(worker, hashes), load_of(worker)
  local holder, deepest, idler_depth = nil, ours, -1
  for _, peer in ipairs(peers) do
    local depth = depth_at(peer, hashes)
    if depth > deepest or (holder and depth == deepest and load_of(peer) < load_of(holder)) then
      holder, deepest = peer, depth
    end
    if load_of(peer) < our_load then idler_depth = math.max(idler_depth, depth) end
  end

  if holder and not (load_of(holder) > our_load and is_in_use(holder, hashes[deepest])) then
    local saved_tokens = length_of(hashes[deepest]) - length_of(hashes[ours])
    local left = seconds_for(request, holder, promised, saved_tokens)
    if left > 0 then return left, true end
  end
  -- A less busy worker is waited for only briefly, since it may be full or frozen.
  local is_better = idler_depth >= ours or (idler_depth >= 0 and is_in_use(worker, hashes[ours]))
  return is_better and request.queued_at + args.balancing_seconds - now or 0
end
