-- Runs before every script. The upper-case constants come from scripts.py.
-- ARGV[1] is a JSON object of arguments; binary arguments follow it.
local args = cjson.decode(ARGV[1])
local call = redis.call

local function key(kind, name) return string.format(KEY[kind], name) end
local function rq_key(kind, name) return string.format(RQ_KEY[kind], name) end

-- Redis's clock is the only one that leases use, so hosts need not agree on the time.
local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

-- As text, since Redis cuts the fraction off a number that a script returns.
local function seconds_since(time) return tostring(time and math.max(now() - time, 0) or 0) end

-- A request's record as a table, whose `state` is nil if there is none.
local function load(id)
  local request, flat = {id = id}, call('HGETALL', key('request', id))
  for i = 1, #flat, 2 do request[flat[i]] = flat[i + 1] end
  request.last_event = tonumber(request.last_event)
  return request
end

local function is_alive(worker) return call('EXISTS', key('report', worker)) == 1 end

-- A stall of Redis itself lets every lease run out. So a running request counts as orphaned only
-- when its worker has also let the chance to beat again pass.
local function is_orphaned(request)
  if is_alive(request.worker) then return false end
  call('HSETNX', key('request', request.id), 'missed_at', now())
  return request.missed_at ~= nil and now() - request.missed_at > tonumber(request.grace)
end

local function is_owner(worker, request)
  return request.state == 'running' and request.worker == worker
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

local function keep_open(id)
  for _, name in ipairs({key('request', id), key('events', id), rq_key('job', id)}) do
    call('EXPIRE', name, OPEN_SECONDS)
  end
end

-- Starts or renews a lease, in the records that RQ keeps for an execution.
local function lease(id, worker, queue, seconds)
  local execution, time = execution_of(id, worker), now()
  local expiry = math.ceil(time + seconds)
  call('ZADD', rq_key('leases', queue), expiry, execution)
  call('ZADD', rq_key('job_executions', id), expiry, worker)
  call('SADD', rq_key('worker_executions', worker), execution)
  call('HSETNX', rq_key('execution', execution), 'created_at', time)
  call('HSET', rq_key('execution', execution),
    'id', worker, 'job_id', id, 'worker_name', worker, 'last_heartbeat', time)
  for _, name in ipairs({rq_key('leases', queue), rq_key('job_executions', id),
      rq_key('worker_executions', worker), rq_key('execution', execution)}) do
    call('EXPIRE', name, OPEN_SECONDS)
  end
  call('HDEL', key('request', id), 'missed_at')
  keep_open(id)
end

local function end_lease(id, worker, queue)
  local execution = execution_of(id, worker)
  call('ZREM', rq_key('leases', queue), execution)
  call('SREM', rq_key('worker_executions', worker), execution)
  call('DEL', rq_key('execution', execution), rq_key('job_executions', id))
  show_state(worker)
end

local function append(request, event)
  local number = request.last_event + 1
  request.last_event = number
  call('XADD', key('events', request.id), number .. '-0', 'event', event)
  if number == 1 then call('EXPIRE', key('events', request.id), OPEN_SECONDS) end
  call('HSET', key('request', request.id), 'last_event', number)
  call('PUBLISH', key('to_gateway', request.gateway), request.id .. ' ' .. number .. ' ' .. event)
end

-- The one way in which a request ends. Its job, and so its prompt, leaves Redis here.
local function finish(request, event, outcome)
  local id = request.id
  append(request, event)
  if request.state == 'queued' then
    call('LREM', rq_key('queue', request.queue), 1, id)
  elseif request.state == 'running' then
    end_lease(id, request.worker, request.queue)
    -- `rq info` files a job under "failed" when it sees its lease expired.
    call('ZREM', rq_key('failed', request.queue), id)
    if call('EXISTS', rq_key('worker', request.worker)) == 1 then
      local count = outcome == 'error' and 'failed_job_count' or 'successful_job_count'
      call('HINCRBY', rq_key('worker', request.worker), count, 1)
    end
  end
  request.state = 'finished'
  call('DEL', rq_key('job', id))
  call('HSET', key('request', id), 'state', 'finished', 'outcome', outcome)
  call('EXPIRE', key('request', id), RETENTION_SECONDS)
  call('EXPIRE', key('events', id), RETENTION_SECONDS)
end

-- Ends a request that no worker will end. One that was being stopped anyway is no error.
local function give_up(request, cause)
  if request.cancelled then
    finish(request, ENDING.abort, 'abort')
  else
    finish(request, ENDING[cause], 'error')
  end
end

local function unregister(worker_key, queue)
  call('SREM', RQ_KEY.workers, worker_key)
  call('SREM', rq_key('queue_workers', queue), worker_key)
end

local function name_of(worker_key) return string.sub(worker_key, #rq_key('worker', '') + 1) end
