-- Writes the events of a worker's steps, for all slots, and returns a worker_side.CommitResult.
--
-- `runs` has {id, attempt} for each request that the worker holds. Only the latest attempt may write.
-- A run with events goes on: the first one's number, each one's count of tokens, and an outcome if
-- one more event follows and ends the reply. ARGV[2] is the worker's report, and then come the events.
local to_cancel, cancel_seconds, behind = {}, {}, {}

-- The report goes first, so whoever sees a reply end finds its slot free and its tokens cached.
if is_alive(args.worker) then
  write_report(ARGV[2])
  local hashes_key = key('prefix_hashes', args.worker)
  if args.resets_hashes then call('DEL', hashes_key) end
  for _, hash in ipairs(args.lost_hashes or {}) do call('SREM', hashes_key, hash) end
  for _, hash in ipairs(args.new_hashes or {}) do call('SADD', hashes_key, hash) end
  if args.new_hashes then call('EXPIRE', hashes_key, OPEN_SECONDS) end
end

local function is_ours(request, attempt)
  return is_owner(args.worker, request) and request.attempt == attempt
end

-- Writes a run in any case. Its first event is at ARGV[at].
local function write(id, attempt, at, first, token_counts, outcome)
  local request = load(id)
  if first and is_ours(request, attempt) then
    local known = request.last_event + 1 - first
    if outcome == 'abort' and not request.cancelled then
      -- An abort that this Redis never asked for is queued again, without the text that it flushed:
      -- its cancel may have come from the Redis that this one has replaced.
      hand_over(request, false)
    elseif known < 0 then
      table.insert(behind, {id, request.last_event})
    else
      for i = known + 1, #token_counts do append(request, ARGV[at + i - 1], token_counts[i]) end
      local end_with = outcome == 'declined' and decline or finish
      if outcome then end_with(request, ARGV[at + #token_counts], outcome) end
      if outcome and request.cancelled then
        table.insert(cancel_seconds, seconds_since(request.cancelled_at))
      end
    end
  end
  if request.state == nil then end_lease(id, args.worker, args.queue) end
  if request.cancelled or not is_ours(request, attempt) then table.insert(to_cancel, id) end
end

-- Does what `write` would for the usual run: the next tokens of a reply that has one reader. Returns
-- false for any other. Nearly all of Redis's time goes here, and most of that to Lua's strings and
-- tables, so it makes as few as it can.
local request_prefix, events_prefix, format = key('request', ''), key('events', ''), string.format
local function write_quickly(id, attempt, at, first, token_counts)
  local record = request_prefix .. id
  local state, worker, its_attempt, cancelled, last, tokens, readers = unpack(call('HMGET', record,
    'state', 'worker', 'attempt', 'cancelled', 'last_event', 'completion_tokens', 'readers'))
  if cancelled or state ~= 'running' or worker ~= args.worker or its_attempt ~= attempt then
    return false
  end
  if not first then return true end
  local slash = readers and not string.find(readers, ' ', 1, true) and string.find(readers, '/', 1, true)
  if not slash or first == 1 or first ~= last + 1 then return false end
  local stream, gateway = events_prefix .. id, string.sub(readers, 1, slash - 1)
  for i = 1, #token_counts do
    last, tokens = format('%d', first + i - 1), tokens + token_counts[i]
    call('XADD', stream, last .. '-0', 'event', ARGV[at + i - 1])
    publish_later(gateway, id .. ' ' .. last .. ' ' .. ARGV[at + i - 1])
  end
  return call('HSET', record, 'last_event', last, 'completion_tokens', format('%d', tokens))
end

local at = 3
for _, run in ipairs(args.runs) do
  local id, attempt, first, token_counts, outcome = unpack(run)
  if outcome or not write_quickly(id, attempt, at, first, token_counts) then
    write(id, attempt, at, first, token_counts, outcome)
  end
  if first then at = at + #token_counts + (outcome and 1 or 0) end
end
return {to_cancel, cancel_seconds, behind}
