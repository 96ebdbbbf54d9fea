-- Writes what a worker's step produced, for all slots. Running it twice is harmless.
-- Returns the ids of the held requests that the worker must drop: cancelled, or no longer its own.
-- And for each cancelled request that has now left its slot, how long that took.
local requests, cancel_seconds = {}, {}
for _, id in ipairs(args.held) do requests[id] = load(id) end

-- The report comes first, so whoever hears that a reply has ended finds its slot free.
if is_alive(args.worker) then call('HSET', key('report', args.worker), 'report', args.report) end

for _, entry in ipairs(args.entries) do
  local request = requests[entry.id]
  if is_owner(args.worker, request) and entry.number > request.last_event then
    if entry.number > request.last_event + 1 then
      -- Redis came back from an older state. A reply with a hole in it must not look whole.
      give_up(request, 'request_lost')
    elseif entry.outcome then
      finish(request, entry.event, entry.outcome)
      if request.cancelled then table.insert(cancel_seconds, seconds_since(request.cancelled_at)) end
    else
      append(request, entry.event)
      call('HINCRBY', key('request', entry.id), 'completion_tokens', entry.tokens)
    end
  end
end

local unwanted = {}
for id, request in pairs(requests) do
  if request.state == nil then end_lease(id, args.worker, args.queue) end
  if request.cancelled or not is_owner(args.worker, request) then table.insert(unwanted, id) end
end
return {unwanted, cancel_seconds}
