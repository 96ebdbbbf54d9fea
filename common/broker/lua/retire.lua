-- A worker leaves. Whatever it still owns is handed over now, rather than when its lease would end.
for _, id in ipairs(ids_leased_to(args.worker)) do
  local request = load(id)
  if is_owner(args.worker, request) then
    hand_over(request, args.has_failed)
  else
    end_lease(id, args.worker, args.queue)
  end
end
unregister(rq_key('worker', args.worker), args.queue)
call('DEL', key('report', args.worker), rq_key('worker', args.worker))
if #waiting_queues(args.queue) + call('EXISTS', rq_key('queue_workers', args.queue)) == 0 then
  call('SREM', RQ_KEY.queues, rq_key('queue', args.queue))
end
