-- Gives a worker up to `room` jobs that it can do, and records their owner and lease. Returns the
-- jobs as {id, data, seconds waited, attempt, events so far, failovers, name of its images}, and
-- whether to ask again shortly.
local worker, jobs = args.worker, {}
local QUARANTINED_FIELD = 'suspect' -- of a worker's report: its latest quarantined request

-- A worker that counts as dead would lose its new jobs at once.
if not is_alive(worker) then return {jobs, 0} end

local function add_to_result(request)
  local events = events_after(request.id, 0)
  if #events < request.last_event then return give_up(request, 'request_lost') end
  local data = call('HGET', rq_key('job', request.id), 'data') or ''
  table.insert(jobs, {request.id, data, seconds_since(request.queued_at), number(request.attempt),
    events, number(request.failovers), request.images or ''})
end

-- If the result of an earlier claim was lost, the worker owns jobs that it does not know of.
local held = {}
for _, id in ipairs(args.held) do held[id] = true end
for _, request in ipairs(job_count(worker) == #args.held and {} or requests_of(worker, args.queue)) do
  if not held[request.id] and #jobs < args.room then add_to_result(request) end
end

-- A request that may have crashed a worker is quarantined: the worker claims nothing more until it
-- has produced a token. After repeated crashes it is isolated, and always runs alone.
local quarantined_id = call('HGET', key('report', worker), QUARANTINED_FIELD)
local latest = quarantined_id and load(quarantined_id) or {}
if is_owner(worker, latest) and (has_no_new_token(latest) or is_isolated(latest)) then
  return {jobs, 0}
end

local function must_refuse(request)
  for _, running in ipairs(is_quarantined(request) and requests_of(worker, args.queue) or {}) do
    if has_no_new_token(running) then return true end
  end
  -- A draining worker takes only what others have handed over.
  return (is_isolated(request) and job_count(worker) > 0)
    or (args.is_draining and not request.failovers)
end

-- A cursor for each queue that this worker may take from. `passed` counts jobs left to its peers.
local cursors = {}
for _, queue in ipairs(waiting_queues(args.queue)) do
  local peers = can_serve(worker, queue) and peers_of(worker, queue)
  -- A draining worker is the last resort: it leaves a queue to any other that can serve it.
  if peers and not (args.is_draining and #peers > 0) then
    cursors[#cursors + 1] = {queue = queue, peers = peers, passed = 0}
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

local function take(request)
  leave_queue(request)
  save(request, {state = 'running', worker = worker, grace = args.grace, claimed_at = now,
    attempt = number(request.attempt) + 1, tokens_at_claim = number(request.completion_tokens)})
  if args.weights then
    save(request, {model_hash = args.weights.model_hash, exact_hash = args.weights.exact_hash,
      weights_attempt = request.attempt})
  end
  call('HDEL', key('request', request.id), 'unserved_at', 'passed_at', 'stranded_at')
  call('HSET', rq_key('job', request.id),
    'status', 'started', 'worker_name', worker, 'started_at', args.timestamp)
  lease(request, args.lease)
  update_rq_state(worker)
  add_to_result(request)
end

-- A begun reply waits this long for a worker with the very weights that began it.
local SAME_WEIGHTS_SECONDS = 1

-- Returns the peers that compete for a job, or nil if this worker must leave it to others.
local function rivals_for(request, peers)
  if not request.failovers then return peers end
  if not may_take(worker, request) then return nil end
  local takers, same = takers_among(peers, request), {}
  local _, exact_hash = weights_of_reply(request)
  for _, peer in ipairs(exact_hash and takers or {}) do
    if select(2, weights_of(peer)) == exact_hash then same[#same + 1] = peer end
  end
  if exact_hash and select(2, weights_of(worker)) == exact_hash then return same end
  if #same == 0 or now - request.queued_at > SAME_WEIGHTS_SECONDS then return takers end
end

-- After leaving this many jobs to peers, the worker takes the next one wherever that is cached.
local MAX_PASSED = 16
local passed, deferred, turn, ask_again = 0, {}, 0, false
while #jobs < args.room do
  local request, cursor = next_job()
  if not request then break end
  local rivals = rivals_for(request, cursor.peers)
  if request.state ~= 'queued' or request.queue ~= cursor.queue then
    leave_queue({id = request.id, queue = cursor.queue})
  elseif not rivals then
    cursor.passed = cursor.passed + 1
  elseif held[request.id] or must_refuse(request) then
    -- A job that was taken from this worker can come back once it has left its old slot.
    ask_again = ask_again or held[request.id]
    break
  else
    local peers = passed < MAX_PASSED and rivals or {}
    local seconds, is_for_prefix = defer_seconds(request, worker, peers, deferred)
    if seconds > 0 then
      ask_again = ask_again or not is_for_prefix or seconds < args.beat
      if not is_for_prefix then break end
      passed, cursor.passed = passed + 1, cursor.passed + 1
    else
      take(request)
      if passed == 0 then turn = math.max(turn, number(request.turn)) end
      if is_quarantined(request) or is_isolated(request) then
        call('HSET', key('report', worker), QUARANTINED_FIELD, request.id)
        break
      end
    end
  end
end
advance_turn(args.queue, turn)
return {jobs, ask_again and 1 or 0}
