-- The only place where a worker gets jobs: it picks up to `room` of them, and records their owner
-- and lease in the same moment. Returns the jobs as {id, data, seconds waited, attempt, events so
-- far, failovers}, and whether to ask again shortly.
local worker, queue_key, jobs = args.worker, rq_key('queue', args.queue), {}

-- A worker that counts as dead would lose its new jobs at once.
if not is_alive(worker) then return {jobs, 0} end

local function give(request)
  local events = events_after(request.id, 0)
  if #events < request.last_event then return give_up(request, 'request_lost') end
  local data = call('HGET', rq_key('job', request.id), 'data') or ''
  table.insert(jobs, {request.id, data, seconds_since(request.queued_at), number(request.attempt),
    events, number(request.failovers)})
end

-- If the answer to an earlier claim was lost, the worker owns jobs that it does not know of.
local held = {}
for _, id in ipairs(args.held) do held[id] = true end
for _, id in ipairs(load_of(worker) == #args.held and {} or ids_leased_to(worker)) do
  if not held[id] and #jobs < args.room then
    local request = load(id)
    if is_owner(worker, request) then give(request) else end_lease(id, worker, args.queue) end
  end
end

local rivals, promised = {}, {}
if call('EXISTS', queue_key) == 1 then
  for other, role in pairs(workers_of(args.queue)) do
    if other ~= worker and role ~= 'draining' then rivals[#rivals + 1] = other end
  end
end

local function holds(ids, is_such)
  for _, id in ipairs(ids) do
    local request = load(id)
    if is_owner(worker, request) and is_such(request) then return true end
  end
  return false
end

-- Nothing joins a suspect before it has gained a token, nor an outcast at all.
local latest_suspect = {call('HGET', key('report', worker), 'suspect') or nil}
if holds(latest_suspect, is_silent) or holds(latest_suspect, is_outcast) then return {jobs, 0} end

local function must_stay_away(request)
  return (is_outcast(request) and load_of(worker) > 0)
    or (is_suspect(request) and holds(ids_leased_to(worker), is_silent))
    -- A draining worker takes only what others have handed over, and only if it is the last resort.
    or (args.is_draining and not request.failovers)
end

local function take(request, is_first)
  local id = request.id
  if is_first and number(request.turn) > 0 then
    call('SET', key('turn', args.queue), request.turn, 'EX', OPEN_SECONDS)
  end
  leave_queue(request)
  save(request, {state = 'running', worker = worker, grace = args.grace,
    attempt = number(request.attempt) + 1, tokens_at_claim = number(request.completion_tokens)})
  call('HDEL', key('request', id), 'unserved_at', 'passed_at')
  call('HSET', rq_key('job', id),
    'status', 'started', 'worker_name', worker, 'started_at', args.timestamp)
  lease(request, args.lease)
  show_state(worker)
  give(request)
end

-- Past this many jobs that are left to others, it takes the next one whatever that has cached.
local MOST_PASSED = 16
local passed, ask_again = 0, 0
while #jobs < args.room do
  local id = call('LINDEX', queue_key, passed)
  if not id then break end
  local request = load(id)
  if request.state ~= 'queued' or request.queue ~= args.queue then
    leave_queue({id = id, queue = args.queue})
  elseif held[id] then
    return {jobs, 1} -- it was taken from this worker, whose slot must be empty of it first
  elseif must_stay_away(request) then
    break
  else
    local seconds, is_for_prefix = 0, false
    if passed < MOST_PASSED then
      seconds, is_for_prefix = seconds_to_leave(request, worker, rivals, promised)
    end
    if seconds > 0 and not is_for_prefix then
      return {jobs, 1}
    elseif seconds > 0 then
      passed = passed + 1
      if seconds < args.beat then ask_again = 1 end
    else
      take(request, passed == 0)
      if is_suspect(request) or is_outcast(request) then
        call('HSET', key('report', worker), 'suspect', id)
        break
      end
    end
  end
end
return {jobs, ask_again}
