-- The order of a model's jobs: self-clocked fair queueing. Each API key has a lane for each
-- priority. A job's `turn` (virtual finish time) is one stride after its lane's last job, or after
-- the current turn. Each RQ list is kept sorted by turn, so a claim takes a head.

local CHUNK = 64

-- Returns the queues of `queue`'s model that have jobs, and unregisters its empty side queues.
local function waiting_queues(queue)
  local main = main_queue(queue)
  local queues, side_prefix = {}, rq_key('queue', main .. '+')
  if call('EXISTS', rq_key('queue', main)) == 1 then queues[1] = main end
  for _, queue_key in ipairs(call('SMEMBERS', RQ_KEY.queues)) do
    if string.sub(queue_key, 1, #side_prefix) == side_prefix then
      local side = name_in('queue', queue_key)
      if call('EXISTS', queue_key) == 1 then
        queues[#queues + 1] = side
      else
        call('SREM', RQ_KEY.queues, queue_key)
        call('DEL', rq_key('queue_workers', side))
      end
    end
  end
  return queues
end

-- Orders jobs that wait in different queues of one model.
local function precedes(request, other)
  local lead = number(other.turn) - number(request.turn)
  return lead > 0 or (lead == 0 and number(request.queued_at) < number(other.queued_at))
end

-- Moves the model's current turn forward. Each queue has a copy, which goes when it is empty.
local function advance_turn(queue, turn)
  for _, each in ipairs(turn > 0 and waiting_queues(queue) or {}) do
    local turn_key = key('turn', each)
    if turn > number(call('GET', turn_key)) then call('SET', turn_key, turn, 'EX', OPEN_SECONDS) end
  end
end

-- Returns the turn of a lane's last job in a queue, or 0, and the jobs behind that one, last first.
-- It searches from the tail, where a lane that floods the queue is found at once.
local function find_lane(queue_key, lane)
  local tail = {}
  for skipped = 0, call('LLEN', queue_key) - 1, CHUNK do
    local ids = call('LRANGE', queue_key, -skipped - CHUNK, -skipped - 1)
    for i = #ids, 1, -1 do
      local fields = call('HMGET', key('request', ids[i]), 'lane', 'turn')
      if fields[1] == lane then return number(fields[2]), tail end
      tail[#tail + 1] = {id = ids[i], turn = number(fields[2])}
    end
  end
  return 0, tail
end

-- Returns a new job's turn, how many of the model's jobs are ahead of it, the jobs behind it in
-- `queue`, last first, and the current turn.
local function find_place(queue, lane, stride)
  local current, last, tails = 0, 0, {}
  for _, each in ipairs(waiting_queues(queue)) do
    current = math.max(current, number(call('GET', key('turn', each))))
    local last_here, tail = find_lane(rq_key('queue', each), lane)
    last, tails[each] = math.max(last, last_here), tail
  end
  local turn, ahead = math.max(current, last) + stride, 0
  for each, tail in pairs(tails) do
    local behind = 0
    while behind < #tail and tail[behind + 1].turn > turn do behind = behind + 1 end
    for i = #tail, behind + 1, -1 do tail[i] = nil end
    -- Jobs that no worker can do must not use up the queue's bound for other jobs.
    if each == queue or next(workers_of(each)) then
      ahead = ahead + call('LLEN', rq_key('queue', each)) - behind
    end
  end
  return turn, ahead, tails[queue] or {}, current
end

local function mark_queued(request)
  save(request, {state = 'queued', queued_at = now})
  call('SADD', RQ_KEY.queues, rq_key('queue', request.queue))
  renew_expiry(request)
  call('PUBLISH', key('wake', main_queue(request.queue)), '')
end

local function leave_queue(request)
  local queue_key = rq_key('queue', request.queue)
  call('LREM', queue_key, 1, request.id)
  if call('EXISTS', queue_key) == 0 then call('DEL', key('turn', request.queue)) end
end
