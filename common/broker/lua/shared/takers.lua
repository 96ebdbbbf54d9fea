-- Which workers may take a request that another has had: only those with the model that began its
-- reply, and none that has declined it.

-- Returns the hashes of the weights that wrote a request's reply so far. There are none before its
-- first token, or if its last worker was of a release that publishes none. A reply that scores its
-- prompt begins earlier, with those logprobs.
local function weights_of_reply(request)
  local is_known = request.weights_attempt and number(request.weights_attempt) == number(request.attempt)
  if not is_known then return end
  local has_scores = request.last_event > 0 and string.find(request.queue, '+prompt_logprobs', 1, true)
  if has_scores or number(request.completion_tokens) > 0 then
    return request.model_hash, request.exact_hash
  end
end

local function weights_of(worker)
  return unpack(call('HMGET', key('report', worker), 'model_hash', 'exact_hash'))
end

-- Whether a worker may take a request: it has not declined it, and runs the model that began it.
local function may_take(worker, request)
  if string.find(request.declined_by or '', ' ' .. worker .. ' ', 1, true) then return false end
  local needed = weights_of_reply(request)
  return not needed or (weights_of(worker) or needed) == needed
end

local function takers_among(workers, request)
  local takers = {}
  for _, worker in ipairs(workers) do
    if may_take(worker, request) then takers[#takers + 1] = worker end
  end
  return takers
end

-- Hands over a request whose failure may be its worker's. If it has been declined too often, or no
-- other worker may take it, it ends with `event` instead.
local MAX_DECLINES = 3
local function decline(request, event)
  local worker = request.worker
  save(request, {declines = number(request.declines) + 1,
    declined_by = (request.declined_by or ' ') .. worker .. ' '})
  if request.declines >= MAX_DECLINES or #takers_among(peers_of(worker, request.queue), request) == 0 then
    return finish(request, event, 'error')
  end
  call('HSET', key('declined', worker), request.id, number(request.completion_tokens))
  call('EXPIRE', key('declined', worker), OPEN_SECONDS)
  hand_over(request, false)
end

-- Counts the requests that a worker has declined, and that the same weights then served elsewhere.
-- Other weights prove nothing: a healthy quantization may overflow where another does not.
local function count_served_elsewhere(worker)
  local declined_key = key('declined', worker)
  local declined = call('HGETALL', declined_key)
  for i = 1, #declined, 2 do
    local request = load(declined[i])
    local is_served = number(request.completion_tokens) > number(declined[i + 1])
    if is_served or not is_open(request) then call('HDEL', declined_key, request.id) end
    local _, ours = weights_of(worker)
    local _, theirs = weights_of_reply(request)
    if is_served and (theirs or false) == ours then
      call('HINCRBY', key('report', worker), 'served_elsewhere', 1)
    end
  end
  return number(call('HGET', key('report', worker), 'served_elsewhere'))
end

-- Ends the handed-over requests, at the front of a queue, that none of its workers has been allowed
-- to take for `patience` seconds. Workers do this, since gateways of older releases would not.
local function end_stranded_requests(queue, patience)
  local index = 0
  while true do
    local id = call('LINDEX', rq_key('queue', queue), index)
    local request = id and call('HEXISTS', key('request', id), 'failovers') == 1 and load(id)
    if not request then return end
    -- With no worker at all, it is for the gateway to end the request.
    local workers = workers_of(queue)
    local has_hope = not next(workers) or number(call('ZSCORE', KEY.loading, request.model)) > now
    for worker in pairs(workers) do has_hope = has_hope or may_take(worker, request) end
    if has_hope then
      call('HDEL', key('request', id), 'stranded_at')
    elseif not request.stranded_at then
      save(request, {stranded_at = now})
    end
    if request.state == 'queued' and not has_hope and now - request.stranded_at > patience then
      give_up(request, 'no_fit_worker')
    else
      index = index + 1
    end
  end
end
