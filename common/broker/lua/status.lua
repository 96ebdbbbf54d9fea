-- Returns a request's record as JSON, with its place in the queue, or nil.
local request = load(args.id)
if request.state == nil then return nil end
if request.state == 'queued' then
  local index = call('LPOS', rq_key('queue', request.queue), args.id)
  request.queue_position = index and index + 1 or nil
  request.worker = nil -- of an earlier attempt
end
return cjson.encode(request)
