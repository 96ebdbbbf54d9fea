-- Registers a worker, or renews all that it holds. A worker is back after one beat if Redis
-- restarts empty. ARGV[2], if given, is the model card.
-- Returns nil, and does nothing, if Redis lacks the card and it was not given. Else it returns
-- whether another worker could take this one's requests, whether its subscription is in place, and
-- how many marks Redis has of it.
local worker, queue, lease_ms = args.worker, args.queue, math.ceil(args.lease * 1000)
local worker_key = rq_key('worker', worker)

if ARGV[2] then call('SET', key('card', args.card_id), ARGV[2]) end
if call('EXPIRE', key('card', args.card_id), OPEN_SECONDS) == 0 then return nil end

local renewed_at = call('HGET', key('report', worker), 'renewed_at')
write_report()
call('EXPIRE', key('marks', worker), OPEN_SECONDS)
call('HSET', key('report', worker),
  'metrics', args.metrics, 'role', args.role, 'capabilities', args.capabilities)
call('PEXPIRE', key('report', worker), lease_ms)
call('SET', key('served', queue), 1, 'EX', SERVED_SECONDS)

for field, value in pairs(args.record) do call('HSET', worker_key, field, value) end
call('PEXPIRE', worker_key, lease_ms)
call('SADD', RQ_KEY.workers, worker_key)
call('SADD', rq_key('queue_workers', queue), worker_key)
call('SADD', RQ_KEY.queues, rq_key('queue', queue))
show_state(worker)
for _, each in ipairs(waiting_queues(queue)) do
  call('EXPIRE', key('turn', each), OPEN_SECONDS)
  -- `rq info`, and gateways that know no capabilities, look here for a side queue's workers.
  if can_serve(worker, each) then call('SADD', rq_key('queue_workers', each), worker_key) end
end

-- Most beats move the deadlines alone, which takes one command for a request instead of a dozen.
local renews_all = now - number(renewed_at) > OPEN_SECONDS / 10
if renews_all then call('HSET', key('report', worker), 'renewed_at', now) end
for _, id in ipairs(ids_leased_to(worker)) do
  local request = renews_all and load(id)
  if not request then
    call('ZADD', rq_key('leases', queue), now + args.lease, execution_of(id, worker))
  elseif is_owner(worker, request) then
    lease(request, args.lease)
  else
    end_lease(id, worker, queue)
  end
end

-- Clear up after dead workers and gateways.
for _, other_key in ipairs(call('SMEMBERS', rq_key('queue_workers', queue))) do
  if call('EXISTS', other_key) == 0 then unregister(other_key, queue) end
end
for _, execution in ipairs(call('ZRANGEBYSCORE', rq_key('leases', queue), 0, now)) do
  local id, owner = string.match(execution, '^([^:]+):(.*)$')
  local request = load(id)
  if not is_owner(owner, request) then
    end_lease(id, owner, queue)
  elseif is_orphaned(request) then
    hand_over(request, true)
  end
end
end_unread_requests()

-- A draining worker may leave once every request that it holds has another worker to go to.
local has_successor = args.role == 'draining' and can_fail_over(queue)
  and #rivals_of(worker, queue) > 0
for _, id in ipairs(has_successor and ids_leased_to(worker) or {}) do
  local its_queue = load(id).queue or queue
  has_successor = has_successor and (its_queue == queue or #rivals_of(worker, its_queue) > 0)
end
return {has_successor and 1 or 0, is_heard(key('cancels', worker)) and 1 or 0,
  call('SCARD', key('marks', worker))}
