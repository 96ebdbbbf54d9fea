-- A request's readers. A request with none is cancelled: at once, or after the grace it asked for.

-- A silent gateway loses its readers after this long. Their requests get at least as long again.
local GATEWAY_LEASE_SECONDS = 5

local function renew_gateway(gateway)
  call('ZADD', KEY.gateways, now + GATEWAY_LEASE_SECONDS, gateway)
  call('EXPIRE', KEY.gateways, OPEN_SECONDS)
  call('EXPIRE', key('reading', gateway), OPEN_SECONDS)
end

local function other_readers(request, reader)
  local others, is_listed = {}, false
  for name in readers_of(request) do
    if name == reader then is_listed = true else others[#others + 1] = name end
  end
  return table.concat(others, ' '), is_listed
end

local function add_reader(request, reader)
  local others, is_listed = other_readers(request, reader)
  if is_listed or not request.readers then return end
  save(request, {readers = others == '' and reader or others .. ' ' .. reader})
  call('ZREM', KEY.unread, request.id)
  call('SADD', key('reading', gateway_of(reader)), request.id .. ' ' .. reader)
  renew_gateway(gateway_of(reader))
end

-- Returns whether it was the last reader of an open request.
local function remove_reader(request, reader)
  call('SREM', key('reading', gateway_of(reader)), request.id .. ' ' .. reader)
  local others, is_listed = other_readers(request, reader)
  if not (is_listed and is_open(request)) then return false end
  save(request, {readers = others})
  return others == ''
end

local function await_reader(request, seconds, is_extension)
  save(request, {is_reprieved = is_extension and 1 or 0})
  call('ZADD', KEY.unread, now + seconds, request.id)
  call('EXPIRE', KEY.unread, LONGEST_OPEN_SECONDS)
  renew_expiry(request)
end

-- Drops the readers of dead gateways, and cancels requests whose grace is over. Every worker and
-- every busy gateway runs it, so that it depends on no one process.
local function end_unread_requests()
  for _, gateway in ipairs(call('ZRANGEBYSCORE', KEY.gateways, 0, now)) do
    for _, reading in ipairs(call('SMEMBERS', key('reading', gateway))) do
      local id, reader = string.match(reading, '^(%S+) (%S+)$')
      local request = load(id)
      -- If it was Redis that was down, the gateway adds its readers again within one lease.
      if remove_reader(request, reader) then
        local grace = request.state == 'preparing' and 0 or number(request.reader_grace)
        await_reader(request, math.max(grace, GATEWAY_LEASE_SECONDS))
      end
    end
    call('ZREM', KEY.gateways, gateway)
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', KEY.unread, 0, now)) do
    local request, lateness = load(id), now - call('ZSCORE', KEY.unread, id)
    call('ZREM', KEY.unread, id)
    if is_open(request) and lateness > 1 and number(request.is_reprieved) == 0 then
      await_reader(request, GATEWAY_LEASE_SECONDS, true) -- Redis was down: nobody could resume
    elseif request.state == 'preparing' then
      forget(request)
    elseif is_open(request) and not request.cancelled then
      -- A client that resumes later did not ask for this cancel, so it gets an error.
      if request.state == 'running' then cancel(request) else save(request, {cancelled = 1}) end
      finish(request, ENDING.unread, 'abort')
    end
  end
end
