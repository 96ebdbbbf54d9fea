-- A worker leaves. Whatever it still owns ends now, rather than when its lease would.
for _, id in ipairs(ids_leased_to(args.worker)) do
  local request = load(id)
  if is_owner(args.worker, request) then give_up(request, 'worker_lost') end
end
unregister(rq_key('worker', args.worker), args.queue)
call('DEL', key('report', args.worker), rq_key('worker', args.worker),
  rq_key('worker_executions', args.worker))
if call('EXISTS', rq_key('queue_workers', args.queue), rq_key('queue', args.queue)) == 0 then
  call('SREM', RQ_KEY.queues, rq_key('queue', args.queue))
end
