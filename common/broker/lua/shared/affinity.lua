-- Which worker should get a job: the one that has cached most of its prompt, if waiting for it
-- beats a prefill, and else the least busy one. See common/protocol/prefixes.py for the hashes.

-- A worker with a free slot takes a job within milliseconds, unless it is frozen.
local FREE_SLOT_SECONDS = 0.5

local function job_count(worker) return call('SCARD', rq_key('worker_executions', worker)) end
local function hashes_of(id) return call('HGET', rq_key('job', id), PREFIX_HASHES_FIELD) or '' end
local function length_of(hash) return hash and tonumber(string.match(hash, '^%d+')) or 0 end

-- Counts the `hashes` that a worker has, by bisection: with a prefix it has all shorter ones.
local function hits_at(worker, hashes)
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

-- How long a job may wait for `holder`, behind `deferred` others, to skip `saving` s of prefill.
local function longest_wait_for(holder, deferred, saving)
  local fields = call('HMGET', key('report', holder), 'capacity', 'turnover')
  local free_slots = number(fields[1]) - job_count(holder) - deferred
  if free_slots > 0 then return math.min(saving, FREE_SLOT_SECONDS) end
  return number(fields[1]) > 0 and (1 - free_slots) * number(fields[2]) < saving and saving or 0
end

-- The worker that runs the first choice of a request with n > 1. It prefills once for all choices.
local function worker_of_first_choice(request)
  local first = request.family and load(request.family)
  return first and first.state == 'running' and is_alive(first.worker) and first.worker
end

-- How much longer a job should wait for `holder`.
local function wait_left(request, holder, deferred, saved_tokens)
  local wait = longest_wait_for(holder, deferred[holder] or 0, saved_tokens * args.token_seconds)
  local left = (request.passed_at or now) + wait - now
  if left > 0 then
    if not request.passed_at then save(request, {passed_at = now}) end
    deferred[holder] = (deferred[holder] or 0) + 1
  end
  return left
end

-- Returns how much longer `worker` should leave a job to one of `peers` (0 or less to take it), and
-- whether the reason is a cached prefix, in which case later jobs may pass it.
-- `deferred` counts, for each peer, the jobs ahead that are left to it.
local function defer_seconds(request, worker, peers, deferred)
  local owner = #peers > 0 and worker_of_first_choice(request)
  if #peers == 0 or owner == worker then return 0 end
  if owner then return wait_left(request, owner, deferred, request.prompt_tokens), true end
  local hashes = {}
  for hash in string.gmatch(hashes_of(request.id), '%S+') do hashes[#hashes + 1] = hash end
  local ours, our_jobs = hits_at(worker, hashes), job_count(worker)
  local holder, most_hits, idler_hits = nil, ours, -1
  for _, peer in ipairs(peers) do
    local hits = hits_at(peer, hashes)
    if hits > most_hits or (holder and hits == most_hits and job_count(peer) < job_count(holder)) then
      holder, most_hits = peer, hits
    end
    if job_count(peer) < our_jobs then idler_hits = math.max(idler_hits, hits) end
  end

  if holder and not (job_count(holder) > our_jobs and is_in_use(holder, hashes[most_hits])) then
    local saved_tokens = length_of(hashes[most_hits]) - length_of(hashes[ours])
    local left = wait_left(request, holder, deferred, saved_tokens)
    if left > 0 then return left, true end
  end
  -- A less busy worker is waited for only briefly, since it may be full or frozen.
  local is_better = idler_hits >= ours or (idler_hits >= 0 and is_in_use(worker, hashes[ours]))
  return is_better and request.queued_at + args.balancing_seconds - now or 0
end
