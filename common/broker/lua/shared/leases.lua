-- Which workers live, and what they hold, in the records that RQ keeps for executions.

local function is_alive(worker) return call('EXISTS', key('report', worker)) == 1 end

-- Whether a worker has every capability in a queue's name.
local function can_serve(worker, queue)
  for need in string.gmatch(queue, '%+([^+]+)') do
    local capabilities = call('HGET', key('report', worker), 'capabilities') or ''
    if not string.find(' ' .. capabilities .. ' ', ' ' .. need .. ' ', 1, true) then return false end
  end
  return true
end

-- The live workers of a queue by name. Each has a `role`: 'serving' or 'draining', or false if it
-- is of a release that cannot go on with a reply.
local function workers_of(queue)
  local roles = {}
  for _, worker_key in ipairs(call('SMEMBERS', rq_key('queue_workers', main_queue(queue)))) do
    local name = name_in('worker', worker_key)
    if is_alive(name) and can_serve(name, queue) then
      roles[name] = call('HGET', key('report', name), 'role')
    end
  end
  return roles
end

-- The other workers that take new jobs from a queue.
local function rivals_of(worker, queue)
  local rivals = {}
  for other, role in pairs(workers_of(queue)) do
    if other ~= worker and role ~= 'draining' then rivals[#rivals + 1] = other end
  end
  return rivals
end

local function write_report()
  call('HSET', key('report', args.worker),
    'report', args.report, 'capacity', args.capacity, 'turnover', args.turnover)
end

local function unregister(worker_key, queue)
  call('DEL', key('marks', name_in('worker', worker_key)))
  call('SREM', RQ_KEY.workers, worker_key)
  call('SREM', rq_key('queue_workers', queue), worker_key)
end

local function is_owner(worker, request)
  return request.state == 'running' and request.worker == worker
end

-- A stall of Redis itself lets every lease run out. So a running request counts as orphaned only
-- when its worker has also let the chance to beat again pass.
local function is_orphaned(request)
  if is_alive(request.worker) then return false end
  if not request.missed_at then save(request, {missed_at = now}) end
  return now - request.missed_at > tonumber(request.grace)
end

-- RQ names an execution JOB:EXECUTION. Here the execution's id is its worker's name.
local function execution_of(id, worker) return id .. ':' .. worker end

local function ids_leased_to(worker)
  local ids = {}
  for i, execution in ipairs(call('SMEMBERS', rq_key('worker_executions', worker))) do
    ids[i] = string.match(execution, '^[^:]+')
  end
  return ids
end

local function show_state(worker)
  if call('EXISTS', rq_key('worker', worker)) == 1 then
    local busy = call('SCARD', rq_key('worker_executions', worker)) > 0
    call('HSET', rq_key('worker', worker), 'state', busy and 'busy' or 'idle')
  end
end

-- Starts a lease, or renews all of its records.
local function lease(request, seconds)
  local id, worker, queue = request.id, request.worker, main_queue(request.queue)
  local execution = execution_of(id, worker)
  call('ZADD', rq_key('leases', queue), now + seconds, execution)
  call('ZADD', rq_key('job_executions', id), now + OPEN_SECONDS, worker)
  call('SADD', rq_key('worker_executions', worker), execution)
  call('HSETNX', rq_key('execution', execution), 'created_at', now)
  call('HSET', rq_key('execution', execution),
    'id', worker, 'job_id', id, 'worker_name', worker, 'last_heartbeat', now)
  for _, name in ipairs({rq_key('leases', queue), rq_key('job_executions', id),
      rq_key('worker_executions', worker), rq_key('execution', execution)}) do
    call('EXPIRE', name, OPEN_SECONDS)
  end
  call('HDEL', key('request', id), 'missed_at')
  keep_open(request)
end

local function end_lease(id, worker, queue)
  local execution = execution_of(id, worker)
  call('ZREM', rq_key('leases', main_queue(queue)), execution)
  call('SREM', rq_key('worker_executions', worker), execution)
  call('ZREM', rq_key('job_executions', id), worker)
  call('DEL', rq_key('execution', execution))
  -- `rq info` files a job under "failed" when it sees its lease expired.
  call('ZREM', rq_key('failed', queue), id)
  show_state(worker)
end
