-- Records that a request waits at a gateway for a model to be loaded, for the next `seconds`.
call('ZREMRANGEBYSCORE', KEY.wanted, 0, now)
call('ZADD', KEY.wanted, now + args.seconds, args.model)
call('EXPIRE', KEY.wanted, math.ceil(args.seconds))
