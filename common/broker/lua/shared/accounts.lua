-- How many bytes of Redis an API key's requests take. Each key has two accounts: one for its stored
-- responses, and one for all other requests.
--
-- Requests end in any release's scripts, and leave by expiry, so nothing can report their going.
-- Instead, each request is due to be measured again when its size may next have changed.
local RECORD_BYTES = 1024 -- about what a request's keys take when they hold next to nothing
local SAMPLED_EVENTS = 4
local OPEN_REMEASURE_SECONDS = 1
local LONGEST_REMEASURE_SECONDS = 60 -- a 0.2 gateway deletes a response and tells no account
local TOTAL_FIELD = '*' -- no id has this character

local function account_of(request, kind) return kind .. ':' .. (request.scope or '') end

-- Returns a request's bytes, and the seconds until it is due again. Returns 0 if it has gone.
local function measure(id)
  local record, conversation = key('request', id), key('conversation', id)
  local state, bytes = call('HGET', record, 'state'), call('STRLEN', conversation)
  if not state and bytes == 0 then return 0 end
  local seconds = call('PTTL', bytes > 0 and conversation or record) / 1000
  seconds = math.min(seconds, LONGEST_REMEASURE_SECONDS)
  if state and state ~= 'finished' then
    seconds, bytes = OPEN_REMEASURE_SECONDS, bytes + call('HSTRLEN', rq_key('job', id), 'data')
    bytes = bytes + number(call('HGET', record, 'image_bytes'))
  end
  -- Reading a whole reply would take too long, so the middle event of each part stands for that part.
  local stream = key('events', id)
  local count = call('XLEN', stream)
  local parts = math.min(count, SAMPLED_EVENTS)
  for part = 1, parts do
    local event = call('XRANGE', stream, math.ceil((part - 0.5) * count / parts), '+', 'COUNT', 1)[1]
    if event then bytes = bytes + math.ceil(#event[2][2] * count / parts) end
  end
  return bytes + RECORD_BYTES + call('HSTRLEN', record, 'view'), math.max(seconds, 0.001)
end

-- Brings a request's entry in an account up to date.
local function charge(account, id)
  local sizes, due = key('account', account), key('account_due', account)
  local bytes, seconds = measure(id)
  local change = bytes - number(call('HGET', sizes, id))
  if change ~= 0 and call('HINCRBY', sizes, TOTAL_FIELD, change) == 0 then
    call('HDEL', sizes, TOTAL_FIELD)
  end
  if bytes == 0 then
    call('HDEL', sizes, id)
    return call('ZREM', due, id)
  end
  call('HSET', sizes, id, bytes)
  call('ZADD', due, now + seconds, id)
end

-- Keeps an account for as long as a request may wait, run on unread, and be retained.
local function keep_account(account, request)
  local seconds = number(request.longest_wait) + LONGEST_OPEN_SECONDS
    + (request.retention or RETENTION_SECONDS)
  for _, name in ipairs({key('account', account), key('account_due', account)}) do
    if call('PTTL', name) < 1000 * seconds then call('EXPIRE', name, math.ceil(seconds)) end
  end
end

-- Returns nil if an account has room for `bytes` more, and else the seconds until it may have.
local function wait_for_room(account, bytes, limit)
  local due = key('account_due', account)
  -- A first, short round keeps up with the key's requests. A longer one comes before a refusal.
  for _, count in ipairs({128, 2048}) do
    for _, id in ipairs(call('ZRANGEBYSCORE', due, 0, now, 'LIMIT', 0, count)) do
      charge(account, id)
    end
    if number(call('HGET', key('account', account), TOTAL_FIELD)) + bytes <= limit then return end
  end
  return number(call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]) - now
end
