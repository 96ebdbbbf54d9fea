-- Writes the events of a worker's steps, for all slots, and returns a worker_side.CommitResult.
--
-- `runs` has {id, attempt} for each request that the worker holds. Only the latest attempt may write.
-- A run with events goes on: the first one's number, each one's count of tokens, and an outcome if
-- one more event follows and ends the reply. ARGV[2] is the worker's report, and then come the events.
-- This is Redis's hot path, so a request in mid-reply costs one read, one write and its events.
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

-- Like `load`, with only the fields that a request in mid-reply needs.
local function peek(id)
  local state, worker, attempt, cancelled, last_event, tokens, readers = unpack(call('HMGET',
    key('request', id),
    'state', 'worker', 'attempt', 'cancelled', 'last_event', 'completion_tokens', 'readers'))
  if not (state and readers) then return load(id) end
  return {id = id, state = state, worker = worker, attempt = attempt, cancelled = cancelled,
    last_event = tonumber(last_event), completion_tokens = tokens, readers = readers}
end

-- Appends the events of a run that Redis does not have yet. The run's first is at ARGV[at].
local function write(request, at, first, token_counts, outcome)
  -- An abort that this Redis never asked for is queued again, without the text that it flushed: its
  -- cancel may have come from the Redis that this one has replaced.
  if outcome == 'abort' and not request.cancelled then return hand_over(request, false) end
  local known, tokens = request.last_event + 1 - first, number(request.completion_tokens)
  if known < 0 then return table.insert(behind, {request.id, request.last_event}) end
  for i = known + 1, #token_counts do
    append(request, ARGV[at + i - 1])
    tokens = tokens + token_counts[i]
  end
  if known < #token_counts then
    request.completion_tokens = tokens
    -- Redis would format a number as a float, which is far slower.
    call('HSET', key('request', request.id), 'last_event', string.format('%d', request.last_event),
      'completion_tokens', string.format('%d', tokens))
  end
  if outcome then
    finish(request, ARGV[at + #token_counts], outcome)
    if request.cancelled then table.insert(cancel_seconds, seconds_since(request.cancelled_at)) end
  end
end

local function is_ours(request, attempt)
  return is_owner(args.worker, request) and number(request.attempt) == attempt
end

local at = 3
for _, run in ipairs(args.runs) do
  local id, attempt, first, token_counts, outcome = unpack(run)
  local request = (first == 1 or outcome) and load(id) or peek(id)
  if first and is_ours(request, attempt) then write(request, at, first, token_counts, outcome) end
  if first then at = at + #token_counts + (outcome and 1 or 0) end
  if request.state == nil then end_lease(id, args.worker, args.queue) end
  if request.cancelled or not is_ours(request, attempt) then table.insert(to_cancel, id) end
end
return {to_cancel, cancel_seconds, behind}
