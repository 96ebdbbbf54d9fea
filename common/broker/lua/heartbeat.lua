-- Registers a worker, or renews all that it holds. It writes everything each time, so a worker
-- is back after one beat if Redis restarts empty. ARGV[2], if given, is the model card.
-- Returns 0, and does nothing, if Redis lacks the card and it was not given.
local worker, queue, lease_ms = args.worker, args.queue, math.ceil(args.lease * 1000)

if ARGV[2] then call('SET', key('card', args.card_id), ARGV[2]) end
if call('EXPIRE', key('card', args.card_id), OPEN_SECONDS) == 0 then return 0 end

call('HSET', key('report', worker), 'report', args.report, 'metrics', args.metrics)
call('PEXPIRE', key('report', worker), lease_ms)
call('SET', key('served', queue), 1, 'PX', math.ceil(args.patience * 1000))

for field, value in pairs(args.record) do call('HSET', rq_key('worker', worker), field, value) end
call('PEXPIRE', rq_key('worker', worker), lease_ms)
call('SADD', RQ_KEY.workers, rq_key('worker', worker))
call('SADD', rq_key('queue_workers', queue), rq_key('worker', worker))
call('SADD', RQ_KEY.queues, rq_key('queue', queue))
show_state(worker)

for _, id in ipairs(ids_leased_to(worker)) do lease(id, worker, queue, args.lease) end

-- Clear up after dead workers, also where no gateway is left to watch their requests.
for _, worker_key in ipairs(call('SMEMBERS', rq_key('queue_workers', queue))) do
  if call('EXISTS', worker_key) == 0 then unregister(worker_key, queue) end
end
for _, execution in ipairs(call('ZRANGEBYSCORE', rq_key('leases', queue), 0, now())) do
  local id, owner = string.match(execution, '^([^:]+):(.*)$')
  local request = load(id)
  if not is_owner(owner, request) then
    call('ZREM', rq_key('leases', queue), execution)
  elseif is_orphaned(request) then
    give_up(request, 'worker_lost')
  end
end
return 1
