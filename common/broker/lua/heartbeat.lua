-- Registers a worker, or renews all that it holds. A worker is back after one beat if Redis
-- restarts empty. ARGV[2], if given, is the model card.
-- Returns nil, and does nothing, if Redis lacks the card and it was not given. Else it returns
-- whether another worker could take this one's requests, whether its subscription is in place, and
-- how many marks Redis has of it.
local worker, queue, lease_ms = args.worker, args.queue, math.ceil(args.lease * 1000)

if ARGV[2] then call('SET', key('card', args.card_id), ARGV[2]) end
if call('EXPIRE', key('card', args.card_id), OPEN_SECONDS) == 0 then return nil end

local renewed_at = call('HGET', key('report', worker), 'renewed_at')
write_report()
call('EXPIRE', key('marks', worker), OPEN_SECONDS)
call('HSET', key('report', worker), 'metrics', args.metrics, 'role', args.role)
call('PEXPIRE', key('report', worker), lease_ms)
call('SET', key('served', queue), 1, 'EX', SERVED_SECONDS)
call('EXPIRE', key('turn', queue), OPEN_SECONDS)

for field, value in pairs(args.record) do call('HSET', rq_key('worker', worker), field, value) end
call('PEXPIRE', rq_key('worker', worker), lease_ms)
call('SADD', RQ_KEY.workers, rq_key('worker', worker))
call('SADD', rq_key('queue_workers', queue), rq_key('worker', worker))
call('SADD', RQ_KEY.queues, rq_key('queue', queue))
show_state(worker)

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
for _, worker_key in ipairs(call('SMEMBERS', rq_key('queue_workers', queue))) do
  if call('EXISTS', worker_key) == 0 then unregister(worker_key, queue) end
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

local has_successor = false
if args.role == 'draining' then
  for _, role in pairs(workers_of(queue)) do
    has_successor = role and (has_successor or role == 'serving')
    if not role then break end
  end
end
return {has_successor and 1 or 0, is_heard(key('cancels', worker)) and 1 or 0,
  call('SCARD', key('marks', worker))}
