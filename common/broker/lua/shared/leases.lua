-- Which workers are alive, and their leases on requests, which are stored as RQ's executions.

local function is_alive(worker) return call('EXISTS', key('report', worker)) == 1 end

-- Whether a worker has every capability in a queue's name.
local function can_serve(worker, queue)
  for need in string.gmatch(queue, '%+([^+]+)') do
    local names = call('HGET', key('report', worker), 'capabilities') or ''
    if not string.find(' ' .. names .. ' ', ' ' .. need .. ' ', 1, true) then return false end
  end
  return true
end

-- Returns the role of each live worker that can serve a queue, by name: 'serving', 'draining', or
-- false for a worker of release 0.1.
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

-- Returns {report, metrics or ''} for every live worker, whatever its model.
local function worker_reports(with_metrics)
  local reports = {}
  for _, worker_key in ipairs(call('SMEMBERS', RQ_KEY.workers)) do
    local report_key = key('report', name_in('worker', worker_key))
    local report = call('HGET', report_key, 'report')
    local metrics = with_metrics and call('HGET', report_key, 'metrics') or ''
    if report then reports[#reports + 1] = {report, metrics} end
  end
  return reports
end

-- Returns the other workers that take new jobs from a queue.
local function peers_of(worker, queue)
  local peers = {}
  for other, role in pairs(workers_of(queue)) do
    if other ~= worker and role ~= 'draining' then peers[#peers + 1] = other end
  end
  return peers
end

local function write_report(report)
  call('HSET', key('report', args.worker),
    'report', report, 'capacity', args.capacity, 'turnover', args.turnover)
end

local function unregister(worker_key, queue)
  call('DEL', key('prefix_hashes', name_in('worker', worker_key)))
  call('SREM', RQ_KEY.workers, worker_key)
  call('SREM', rq_key('queue_workers', queue), worker_key)
end

local function is_owner(worker, request)
  return request.state == 'running' and request.worker == worker
end

-- Whether a running request's worker is dead. A stall of Redis itself lets every lease expire, so
-- a worker has a `grace` for its next heartbeat, from when it is first found missing.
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

local function update_rq_state(worker)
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
  renew_expiry(request)
end

local function end_lease(id, worker, queue)
  local execution = execution_of(id, worker)
  call('ZREM', rq_key('leases', main_queue(queue)), execution)
  call('SREM', rq_key('worker_executions', worker), execution)
  call('ZREM', rq_key('job_executions', id), worker)
  call('DEL', rq_key('execution', execution))
  -- `rq info` files a job under "failed" when it sees its lease expired.
  call('ZREM', rq_key('failed', queue), id)
  update_rq_state(worker)
end

-- Returns the requests that a worker owns, and ends its leases on any others.
local function requests_of(worker, queue)
  local owned = {}
  for _, id in ipairs(ids_leased_to(worker)) do
    local request = load(id)
    if is_owner(worker, request) then
      owned[#owned + 1] = request
    else
      end_lease(id, worker, queue)
    end
  end
  return owned
end
