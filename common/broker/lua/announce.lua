-- Records that a worker is loading a model, for the next `seconds`, or how its loading has ended.
local refused = key('refused', args.setup)
if args.state == 'refused' then
  -- Any other worker that is loading the model announces it again within a second.
  call('ZREM', KEY.loading, args.model)
  call('SET', refused, '', 'EX', args.seconds)
elseif args.state == 'loaded' then
  call('DEL', refused)
elseif call('EXISTS', refused) == 0 then
  call('ZREMRANGEBYSCORE', KEY.loading, 0, now)
  call('ZADD', KEY.loading, now + args.seconds, args.model)
  call('EXPIRE', KEY.loading, math.ceil(args.seconds))
end
