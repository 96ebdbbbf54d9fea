-- Registers a worker and renews its leases, so one heartbeat restores it to an emptied Redis.
-- ARGV[2], if given, is the model card. If neither that nor Redis has it, this only returns nil.
-- Else it returns a worker_side.Heartbeat, and how many of the worker's prefix hashes Redis has.
local SERVED_SECONDS = 20
local worker, queue, lease_ms = args.worker, args.queue, math.ceil(args.lease * 1000)
local worker_key = rq_key('worker', worker)

if ARGV[2] then call('SET', key('card', args.card_id), ARGV[2]) end
if call('EXPIRE', key('card', args.card_id), OPEN_SECONDS) == 0 then return nil end

write_report(args.report)
call('EXPIRE', key('prefix_hashes', worker), OPEN_SECONDS)
call('HSET', key('report', worker),
  'metrics', args.metrics, 'role', args.role, 'capabilities', args.capabilities)
for field, value in pairs(args.weights or {}) do call('HSET', key('report', worker), field, value) end
call('PEXPIRE', key('report', worker), lease_ms)
call('SET', key('served', queue), 1, 'EX', SERVED_SECONDS)

for field, value in pairs(args.record) do call('HSET', worker_key, field, value) end
call('PEXPIRE', worker_key, lease_ms)
call('SADD', RQ_KEY.workers, worker_key)
call('SADD', rq_key('queue_workers', queue), worker_key)
call('SADD', RQ_KEY.queues, rq_key('queue', queue))
update_rq_state(worker)
for _, each in ipairs(waiting_queues(queue)) do
  call('EXPIRE', key('turn', each), OPEN_SECONDS)
  end_stranded_requests(each, args.patience)
  -- `rq info`, and gateways that know no capabilities, look here for a side queue's workers.
  if can_serve(worker, each) then call('SADD', rq_key('queue_workers', each), worker_key) end
end

-- Most heartbeats only move the deadlines, which takes one command, not a dozen for each request.
if now - number(call('HGET', key('report', worker), 'renewed_at')) > OPEN_SECONDS / 10 then
  call('HSET', key('report', worker), 'renewed_at', now)
  for _, request in ipairs(requests_of(worker, queue)) do lease(request, args.lease) end
end
local deadline, leases = string.format('%.6f', now + args.lease), {}
for i, execution in ipairs(call('SMEMBERS', rq_key('worker_executions', worker))) do
  leases[2 * i - 1], leases[2 * i] = deadline, execution
end
if leases[1] then call('ZADD', rq_key('leases', queue), unpack(leases)) end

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
  and #peers_of(worker, queue) > 0
for _, request in ipairs(has_successor and requests_of(worker, queue) or {}) do
  if #takers_among(peers_of(worker, request.queue), request) == 0 then has_successor = false end
end

local other_weights = {}
for _, peer in ipairs(args.lists_other_weights and peers_of(worker, queue) or {}) do
  local label, exact_hash = unpack(call('HMGET', key('report', peer), 'label', 'exact_hash'))
  if label and exact_hash ~= args.weights.exact_hash then
    table.insert(other_weights, {label, weights_of(peer) == args.weights.model_hash and 1 or 0})
  end
end
return {has_successor and 1 or 0, has_subscriber(key('cancels', worker)),
  count_served_elsewhere(worker), other_weights, call('SCARD', key('prefix_hashes', worker))}
