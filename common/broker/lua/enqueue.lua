-- Puts a reserved request into its RQ queue. ARGV[2...] are the fields of RQ's job record.
-- If too many jobs would be ahead, it does nothing, and returns the seconds until a place is free.
local request, queue_key = load(args.id), rq_key('queue', args.queue)
if request.state ~= 'preparing' then return end
if request.cancelled then return finish(request, ENDING.abort, 'abort') end

local lane = (request.scope or '') .. ' ' .. args.stride
local turn, ahead, next_id, current_turn = find_place(args.queue, lane, args.stride)
if ahead >= args.max_ahead then
  local head = load(call('LINDEX', rq_key('queue', waiting_queues(args.queue)[1]), 0))
  return tostring(seconds_since(head.queued_at) / ahead)
end

save(request, {queue = args.queue, model = args.model, prompt_tokens = args.prompt_tokens,
  lane = lane, turn = turn, view = args.view, family = args.family})
call('HSET', rq_key('job', args.id), unpack(ARGV, 2))
if next_id then
  call('LINSERT', queue_key, 'BEFORE', next_id, args.id)
else
  call('RPUSH', queue_key, args.id)
end
mark_queued(request)
advance_turn(args.queue, current_turn) -- a queue that was empty has no copy of it yet
