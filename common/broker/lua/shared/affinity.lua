-- Which worker should have a job: the one that has read most of its prompt, if that is quicker than
-- the one that asks, and else the one with least to do. See common/protocol/prefixes.py for marks.

-- A worker with a free slot takes a job within milliseconds, unless it is frozen.
local FREE_SLOT_SECONDS = 0.5

local function load_of(worker) return call('SCARD', rq_key('worker_executions', worker)) end

local function marks_of(id) return call('HGET', rq_key('job', id), 'marks') or '' end

-- How many of the marks a worker has. With one, it has all before it.
local function depth_at(worker, marks)
  local low, high = 0, #marks
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if call('SISMEMBER', key('marks', worker), marks[middle]) == 1 then
      low = middle
    else
      high = middle - 1
    end
  end
  return low
end

local function length_of(mark) return mark and tonumber(string.match(mark, '^%d+')) or 0 end

-- A prefix that requests want at the same time is worth having on more workers.
local function is_in_use(worker, mark)
  for _, id in ipairs(ids_leased_to(worker)) do
    local has_it = string.find(marks_of(id), mark, 1, true)
    if has_it and not call('HGET', key('request', id), 'cancelled') then return true end
  end
  return false
end

-- How long a job may wait for `holder`, behind `promised` others, to be spared `saving` seconds.
local function patience_with(holder, promised, saving)
  local fields = call('HMGET', key('report', holder), 'capacity', 'turnover')
  local vacancies = number(fields[1]) - load_of(holder) - promised
  if vacancies > 0 then return math.min(saving, FREE_SLOT_SECONDS) end
  return number(fields[1]) > 0 and (1 - vacancies) * number(fields[2]) < saving and saving or 0
end

-- Choices with one prompt go where the first of them is, which reads it once for all.
local function family_holder(request)
  local first = request.family and load(request.family)
  return first and first.state == 'running' and is_alive(first.worker) and first.worker
end

-- How much longer a job should wait for `holder`.
local function seconds_for(request, holder, promised, saved_tokens)
  local patience = patience_with(holder, promised[holder] or 0, saved_tokens * args.token_seconds)
  local left = (request.passed_at or now) + patience - now
  if left > 0 then
    if not request.passed_at then save(request, {passed_at = now}) end
    promised[holder] = (promised[holder] or 0) + 1
  end
  return left
end

-- Returns how much longer `worker` should leave a job to one of `rivals`: 0 or less to take it.
-- And whether that is for the job's prefix, so that later jobs may pass it.
-- `promised` counts the jobs ahead of it that are left to each.
local function seconds_to_leave(request, worker, rivals, promised)
  local sibling = #rivals > 0 and family_holder(request)
  if #rivals == 0 or sibling == worker then return 0 end
  if sibling then return seconds_for(request, sibling, promised, request.prompt_tokens), true end
  local marks = {}
  for mark in string.gmatch(marks_of(request.id), '%S+') do marks[#marks + 1] = mark end
  local ours, our_load = depth_at(worker, marks), load_of(worker)
  local holder, deepest, idler_depth = nil, ours, -1
  for _, rival in ipairs(rivals) do
    local depth = depth_at(rival, marks)
    if depth > deepest or (holder and depth == deepest and load_of(rival) < load_of(holder)) then
      holder, deepest = rival, depth
    end
    if load_of(rival) < our_load then idler_depth = math.max(idler_depth, depth) end
  end

  if holder and not (load_of(holder) > our_load and is_in_use(holder, marks[deepest])) then
    local left = seconds_for(request, holder, promised,
      length_of(marks[deepest]) - length_of(marks[ours]))
    if left > 0 then return left, true end
  end
  -- Only briefly: the less busy worker may be full or frozen.
  local is_better_off = idler_depth >= ours or (idler_depth >= 0 and is_in_use(worker, marks[ours]))
  return is_better_off and request.queued_at + args.courtesy - now or 0
end
