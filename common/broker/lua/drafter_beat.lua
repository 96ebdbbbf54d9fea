-- Stores a remote drafter's report, ARGV[2], for `lease` seconds, and sends it to all workers.
-- Returns whether the drafter's subscription is in place, and the live workers' reports.
call('ZREMRANGEBYSCORE', KEY.drafters, 0, now)
if args.lease > 0 then
  call('SET', key('drafter', args.name), ARGV[2], 'PX', math.ceil(args.lease * 1000))
  call('ZADD', KEY.drafters, now + args.lease, args.name)
  call('EXPIRE', KEY.drafters, math.ceil(args.lease))
else
  call('DEL', key('drafter', args.name))
  call('ZREM', KEY.drafters, args.name)
end
call('PUBLISH', key('drafter_reports', args.database), ARGV[2])
return {has_subscriber(args.channel), worker_reports(false)}
