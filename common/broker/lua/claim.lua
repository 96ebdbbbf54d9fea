-- The only place where a worker gets jobs: it picks up to `room` of them, and records their owner
-- and lease in the same moment. Returns the jobs as {id, data, seconds waited, attempt, events so
-- far, failovers}, and whether to ask again shortly.
local worker, jobs = args.worker, {}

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

-- A cursor for each queue that this worker may take from. `passed` counts jobs left to its rivals.
local cursors = {}
for _, queue in ipairs(waiting_queues(args.queue)) do
  local rivals = can_serve(worker, queue) and rivals_of(worker, queue)
  -- A draining worker is the last resort: it leaves a queue to any other that can serve it.
  if rivals and not (args.is_draining and #rivals > 0) then
    cursors[#cursors + 1] = {queue = queue, rivals = rivals, passed = 0}
  end
end

-- Returns the job that is first in turn among the cursors, and its cursor.
local function next_job()
  local first, its_cursor
  for _, cursor in ipairs(cursors) do
    local id = call('LINDEX', rq_key('queue', cursor.queue), cursor.passed)
    local request = id and load(id)
    if id and (not first or precedes(request, first)) then first, its_cursor = request, cursor end
  end
  return first, its_cursor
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

local function take(request)
  local id = request.id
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
local passed, promised, turn, ask_again = 0, {}, 0, false
while #jobs < args.room do
  local request, cursor = next_job()
  if not request then break end
  if request.state ~= 'queued' or request.queue ~= cursor.queue then
    leave_queue({id = request.id, queue = cursor.queue})
  elseif held[request.id] or must_stay_away(request) then
    -- A job that was taken from this worker can come back once it has left its old slot.
    ask_again = ask_again or held[request.id]
    break
  else
    local rivals = passed < MOST_PASSED and cursor.rivals or {}
    local seconds, is_for_prefix = seconds_to_leave(request, worker, rivals, promised)
    if seconds > 0 then
      ask_again = ask_again or not is_for_prefix or seconds < args.beat
      if not is_for_prefix then break end
      passed, cursor.passed = passed + 1, cursor.passed + 1
    else
      take(request)
      if passed == 0 then turn = math.max(turn, number(request.turn)) end
      if is_suspect(request) or is_outcast(request) then
        call('HSET', key('report', worker), 'suspect', request.id)
        break
      end
    end
  end
end
advance_turn(args.queue, turn)
return {jobs, ask_again and 1 or 0}
