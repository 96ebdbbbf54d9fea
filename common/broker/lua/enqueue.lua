-- Puts a reserved request into its RQ queue. ARGV[2...] are the fields of RQ's job record.
local request = load(args.id)
if request.state ~= 'preparing' then return end

call('HSET', key('request', args.id), 'prompt_tokens', args.prompt_tokens)
if request.cancelled then return finish(request, ENDING.abort, 'abort') end

call('HSET', key('request', args.id), 'state', 'queued', 'queue', args.queue, 'queued_at', now())
call('HSET', rq_key('job', args.id), unpack(ARGV, 2))
call('RPUSH', rq_key('queue', args.queue), args.id)
call('SADD', RQ_KEY.queues, rq_key('queue', args.queue))
keep_open(args.id)
call('PUBLISH', key('wake', args.queue), '')
