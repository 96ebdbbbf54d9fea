-- Records why a worker is not serving, for the next `seconds`. Only the latest notes are kept.
local MAX_FAULTS = 64
call('ZADD', KEY.faults, now + args.seconds, args.fault)
call('ZREMRANGEBYRANK', KEY.faults, 0, -MAX_FAULTS - 1)
call('EXPIRE', KEY.faults, args.seconds)
