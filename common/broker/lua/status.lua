-- Returns a request's record as JSON, with its place among its model's waiting jobs, or nil.
local request = load(args.id)
if request.state == nil then return nil end
if request.state == 'queued' then
  local index = call('LPOS', rq_key('queue', request.queue), args.id)
  for _, queue in ipairs(index and waiting_queues(request.queue) or {}) do
    local ids = queue ~= request.queue and call('LRANGE', rq_key('queue', queue), 0, -1) or {}
    for _, id in ipairs(ids) do
      if precedes(load(id), request) then index = index + 1 else break end
    end
  end
  request.queue_position = index and index + 1 or nil
  request.worker = nil -- it is that of an earlier attempt
end
return cjson.encode(request)
