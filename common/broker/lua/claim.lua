-- The only place where a worker gets jobs: it picks up to `room` of them, and records their owner
-- and lease in the same moment. Returns the jobs as {id, data, seconds waited}, and whether to ask
-- again shortly.
local worker, queue_key, jobs = args.worker, rq_key('queue', args.queue), {}

-- A worker that counts as dead would see its new jobs failed at once.
if not is_alive(worker) then return {jobs, 0} end

local function hand_over(id)
  local data = call('HGET', rq_key('job', id), 'data') or ''
  table.insert(jobs, {id, data, seconds_since(load(id).queued_at)})
end

-- If the answer to an earlier claim was lost, the worker owns jobs that it does not know of.
local held = {}
for _, id in ipairs(args.held) do held[id] = true end
for _, id in ipairs(ids_leased_to(worker)) do
  if not held[id] and #jobs < args.room then hand_over(id) end
end

local function load_of(name) return call('SCARD', rq_key('worker_executions', name)) end

local function another_has_less_to_do()
  for _, worker_key in ipairs(call('SMEMBERS', rq_key('queue_workers', args.queue))) do
    local other = name_of(worker_key)
    if is_alive(other) and load_of(other) < load_of(worker) then return true end
  end
  return false
end

while #jobs < args.room do
  local id = call('LINDEX', queue_key, 0)
  if not id then break end
  local request = load(id)
  local is_waiting = request.state == 'queued' and request.queue == args.queue
  -- A new job is left to a less busy worker, but only briefly: that one may be full or frozen.
  if is_waiting and now() - request.queued_at < args.courtesy and another_has_less_to_do() then
    return {jobs, 1}
  end
  call('LPOP', queue_key)
  if is_waiting then
    call('HSET', key('request', id), 'state', 'running', 'worker', worker, 'grace', args.grace)
    call('HSET', rq_key('job', id),
      'status', 'started', 'worker_name', worker, 'started_at', args.timestamp)
    lease(id, worker, args.queue, args.lease)
    show_state(worker)
    hand_over(id)
  end
end
return {jobs, 0}
