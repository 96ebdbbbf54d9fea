-- Unregisters a worker, and hands its requests over now rather than when its lease would end.
for _, request in ipairs(requests_of(args.worker, args.queue)) do
  hand_over(request, args.has_failed)
end
unregister(rq_key('worker', args.worker), args.queue)
call('DEL', key('report', args.worker), key('declined', args.worker),
  rq_key('worker', args.worker))
if #waiting_queues(args.queue) + call('EXISTS', rq_key('queue_workers', args.queue)) == 0 then
  call('SREM', RQ_KEY.queues, rq_key('queue', args.queue))
end
