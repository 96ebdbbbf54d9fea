-- Writes the events of a worker's step, for all slots, and returns a worker_side.CommitResult.
-- `held` has the attempt under which the worker claimed each request. Only the latest may write.
local requests, cancel_seconds, behind = {}, {}, {}
for id in pairs(args.held) do requests[id] = load(id) end

local function is_ours(request)
  return is_owner(args.worker, request) and number(request.attempt) == args.held[request.id]
end

-- The report goes first, so whoever sees a reply end finds its slot free and its tokens cached.
if is_alive(args.worker) then
  write_report()
  local hashes_key = key('prefix_hashes', args.worker)
  if args.resets_hashes then call('DEL', hashes_key) end
  for _, hash in ipairs(args.lost_hashes or {}) do call('SREM', hashes_key, hash) end
  for _, hash in ipairs(args.new_hashes or {}) do call('SADD', hashes_key, hash) end
  if args.new_hashes then call('EXPIRE', hashes_key, OPEN_SECONDS) end
end

-- An abort that this Redis never asked for is queued again: its cancel may have come from the Redis
-- that this one has replaced.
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

local to_cancel = {}
for id, request in pairs(requests) do
  if request.state == nil then end_lease(id, args.worker, args.queue) end
  if request.cancelled or not is_ours(request) then table.insert(to_cancel, id) end
end
return {to_cancel, cancel_seconds, behind}
