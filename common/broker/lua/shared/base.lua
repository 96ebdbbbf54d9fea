-- Arguments, keys, time and request records. Constants that no Lua file defines are scripts.py's.
-- ARGV[1] is a JSON object of arguments; binary arguments follow it.
local args = cjson.decode(ARGV[1])
local call = redis.call

local function key(kind, name) return string.format(KEY[kind], name) end
local function rq_key(kind, name) return string.format(RQ_KEY[kind], name) end
local function name_in(kind, full_key) return string.sub(full_key, #rq_key(kind, '') + 1) end

-- A model has a main queue, and a side queue MAIN+NEED+... for each set of capabilities that
-- waiting jobs need. Workers and leases are registered under the main queue.
local function main_queue(queue) return string.match(queue, '^[^+]+') end

-- Redis's clock is the only one that leases use, so hosts need not agree on the time.
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- Returns text, since Redis cuts the fraction off a number that a script returns.
local function seconds_since(time) return tostring(time and math.max(now - time, 0) or 0) end

local function number(text) return tonumber(text) or 0 end

-- Returns a request's record as a table, whose `state` is nil if there is none.
local function load(id)
  local request, flat = {id = id}, call('HGETALL', key('request', id))
  for i = 1, #flat, 2 do request[flat[i]] = flat[i + 1] end
  request.last_event = tonumber(request.last_event)
  return request
end

-- Sets fields of a request, in Redis and in its table.
local function save(request, fields)
  local flat = {}
  for field, value in pairs(fields) do
    request[field] = value
    flat[#flat + 1] = field
    flat[#flat + 1] = value
  end
  call('HSET', key('request', request.id), unpack(flat))
end

local function is_open(request) return request.state ~= nil and request.state ~= 'finished' end

local function renew_expiry(request)
  local id, seconds = request.id, OPEN_SECONDS + math.ceil(number(request.reader_grace))
  for _, name in ipairs({key('request', id), key('events', id), rq_key('job', id)}) do
    call('EXPIRE', name, seconds)
  end
  if request.scope then call('EXPIRE', key('open', request.scope), LONGEST_OPEN_SECONDS) end
  if request.images then call('EXPIRE', key('images', request.images), LONGEST_OPEN_SECONDS) end
end

-- Returns 1 or 0. A subscriber cannot tell by itself that it listens to a server that has gone.
local function has_subscriber(channel) return math.min(call('PUBSUB', 'NUMSUB', channel)[2], 1) end
