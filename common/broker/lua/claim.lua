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
for _, id in ipairs(ids_leased_to(worker)) do
  if not held[id] and #jobs < args.room then
    local request = load(id)
    if is_owner(worker, request) then give(request) else end_lease(id, worker, args.queue) end
  end
end

local function load_of(name) return call('SCARD', rq_key('worker_executions', name)) end

local function another_has_less_to_do()
  for other, role in pairs(workers_of(args.queue)) do
    if role ~= 'draining' and load_of(other) < load_of(worker) then return true end
  end
  return false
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

while #jobs < args.room do
  local id = call('LINDEX', queue_key, 0)
  if not id then break end
  local request = load(id)
  if request.state ~= 'queued' or request.queue ~= args.queue then
    leave_queue({id = id, queue = args.queue})
  elseif held[id] then
    return {jobs, 1} -- it was taken from this worker, whose slot must be empty of it first
  elseif must_stay_away(request) then
    break
  elseif now - request.queued_at < args.courtesy and another_has_less_to_do() then
    return {jobs, 1} -- but only briefly: the less busy worker may be full or frozen
  else
    if number(request.turn) > 0 then
      call('SET', key('turn', args.queue), request.turn, 'EX', OPEN_SECONDS)
    end
    leave_queue(request)
    save(request, {state = 'running', worker = worker, grace = args.grace,
      attempt = number(request.attempt) + 1, tokens_at_claim = number(request.completion_tokens)})
    call('HDEL', key('request', id), 'unserved_at')
    call('HSET', rq_key('job', id),
      'status', 'started', 'worker_name', worker, 'started_at', args.timestamp)
    lease(request, args.lease)
    show_state(worker)
    give(request)
    if is_suspect(request) or is_outcast(request) then
      call('HSET', key('report', worker), 'suspect', id)
      break
    end
  end
end
return {jobs, 0}
