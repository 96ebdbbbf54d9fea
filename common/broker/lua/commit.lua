-- Writes what a worker's step produced, for all slots. Running it twice is harmless.
-- `held` has the attempt under which the worker got each request. Any other is fenced off.
--
-- Returns the ids of the requests that the worker must drop: cancelled, or no longer its own. For
-- each cancelled request that has now left its slot, how long that took. And for each request of
-- which Redis has lost the newest events, its id and the last one that is left.
local requests, cancel_seconds, behind = {}, {}, {}
for id in pairs(args.held) do requests[id] = load(id) end

local function is_ours(request)
  return is_owner(args.worker, request) and number(request.attempt) == args.held[request.id]
end

-- These come first, so whoever hears that a reply has ended finds its slot free and its text cached.
if is_alive(args.worker) then
  write_report()
  local marks = key('marks', args.worker)
  if args.resets_marks then call('DEL', marks) end
  for _, mark in ipairs(args.lost_marks or {}) do call('SREM', marks, mark) end
  for _, mark in ipairs(args.marks or {}) do call('SADD', marks, mark) end
  if args.marks then call('EXPIRE', marks, OPEN_SECONDS) end
end

-- A worker may drop a request on the word of a Redis that has been replaced since.
for _, entry in ipairs(args.entries) do
  local request = requests[entry.id]
  if entry.outcome == 'abort' and is_ours(request) and not request.cancelled then
    hand_over(request, false)
  end
end

for _, entry in ipairs(args.entries) do
  local request = requests[entry.id]
  if is_ours(request) and entry.number > request.last_event then
    if entry.number > request.last_event + 1 then
      behind[#behind + 1] = {entry.id, request.last_event}
    elseif entry.outcome then
      finish(request, entry.event, entry.outcome)
      if request.cancelled then table.insert(cancel_seconds, seconds_since(request.cancelled_at)) end
    else
      append(request, entry.event, entry.tokens)
    end
  end
end

local unwanted = {}
for id, request in pairs(requests) do
  if request.state == nil then end_lease(id, args.worker, args.queue) end
  if request.cancelled or not is_ours(request) then table.insert(unwanted, id) end
end
return {unwanted, cancel_seconds, behind}
