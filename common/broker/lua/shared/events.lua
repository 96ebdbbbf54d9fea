-- A request's events, and how it ends.
-- A reader is one HTTP response that follows a request. Its name is GATEWAY/NUMBER.

local USAGE_SECONDS = 30 * 24 * 3600
local IMAGE_USERS_FIELD = 'users' -- beside a request's images: how many of its choices are open

local function gateway_of(reader) return string.match(reader, '^[^/]+') end
local function readers_of(request) return string.gmatch(request.readers or '', '%S+') end

-- Lines to publish, by gateway. Each gets one message from a script, however many events it writes.
local unpublished = {}

local function publish()
  for gateway, lines in pairs(unpublished) do
    call('PUBLISH', key('to_gateway', gateway), table.concat(lines, '\n'))
  end
end

local function publish_later(gateway, line)
  local lines = unpublished[gateway] or {}
  unpublished[gateway] = lines
  if lines[#lines] ~= line then lines[#lines + 1] = line end
end

local function append(request, event, tokens)
  local id, count = request.id, request.last_event + 1
  call('XADD', key('events', id), count .. '-0', 'event', event)
  save(request, {last_event = count, completion_tokens = number(request.completion_tokens) + tokens})
  if count == 1 then
    renew_expiry(request)
    local size = request.images and string.match(event, '"prompt_tokens":(%d+)')
    if size then save(request, {prompt_tokens = size}) end
  end

  local line = id .. ' ' .. count .. ' ' .. event
  -- A gateway of release 0.1 lists no readers, and takes only one event in a message.
  if not request.readers then call('PUBLISH', key('to_gateway', request.gateway), line) end
  for reader in readers_of(request) do publish_later(gateway_of(reader), line) end
end

local function events_after(id, count)
  local events = {}
  for i, entry in ipairs(call('XRANGE', key('events', id), count + 1, '+')) do
    if entry[1] ~= (count + i) .. '-0' then break end
    events[i] = entry[2][2]
  end
  return events
end

local function remove_from_indexes(request)
  for reader in readers_of(request) do
    call('SREM', key('reading', gateway_of(reader)), request.id .. ' ' .. reader)
  end
  call('ZREM', KEY.unread, request.id)
  if request.scope then call('SREM', key('open', request.scope), request.id) end
end

-- Frees the id of a request that never reached the queue.
local function forget(request)
  remove_from_indexes(request)
  call('DEL', key('request', request.id))
end

-- Ends a request; nothing else does. Its job, and so its prompt, leaves Redis here.
local function finish(request, event, outcome)
  local id = request.id
  append(request, event, 0)
  if request.state == 'queued' then
    leave_queue(request)
  elseif request.state == 'running' then
    end_lease(id, request.worker, request.queue)
    if call('EXISTS', rq_key('worker', request.worker)) == 1 then
      local count = outcome == 'error' and 'failed_job_count' or 'successful_job_count'
      call('HINCRBY', rq_key('worker', request.worker), count, 1)
    end
  end
  if request.key_name and request.worker then
    call('HINCRBY', KEY.usage, 'prompt ' .. request.key_name, request.prompt_tokens)
    call('HINCRBY', KEY.usage, 'completion ' .. request.key_name, request.completion_tokens)
    call('EXPIRE', KEY.usage, USAGE_SECONDS)
  end
  remove_from_indexes(request)
  save(request, {state = 'finished', outcome = outcome})
  call('DEL', rq_key('job', id))
  local images = request.images and key('images', request.images)
  if images and call('HINCRBY', images, IMAGE_USERS_FIELD, -1) <= 0 then call('DEL', images) end
  local seconds = math.max(request.retention or RETENTION_SECONDS, number(request.reader_grace))
  call('EXPIRE', key('request', id), math.ceil(seconds))
  call('EXPIRE', key('events', id), math.ceil(seconds))
end

-- Ends a request that no worker will end: with an error, unless it was cancelled anyway.
local function give_up(request, cause, detail)
  if request.cancelled then return finish(request, ENDING.abort, 'abort') end
  finish(request, string.format(ENDING[cause], detail), 'error')
end

-- Cancels a request. The message to its worker may be lost, so every commit also reads the flag.
local function cancel(request)
  save(request, {cancelled = 1, cancelled_at = request.cancelled_at or now})
  if request.state ~= 'running' then return finish(request, ENDING.abort, 'abort') end
  call('PUBLISH', key('cancels', request.worker), request.id)
end
