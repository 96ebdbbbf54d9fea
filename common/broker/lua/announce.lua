-- Records that a worker is loading a model, for the next `seconds`.
call('ZREMRANGEBYSCORE', KEY.loading, 0, now)
call('ZADD', KEY.loading, now + args.seconds, args.model)
call('EXPIRE', KEY.loading, math.ceil(args.seconds))
