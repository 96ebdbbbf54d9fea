-- The order of a queue: self-clocked fair queueing. Each key has a lane for each priority. A job's
-- `turn` is one stride after that of the job before it in its lane, or after the queue's present
-- turn. RQ's list is kept sorted by turn, so a claim takes its head, and `rq info` is right.

local CHUNK = 64

-- The turn of a new job, how many jobs are ahead of it, and the id of the one just behind it.
local function find_place(queue, lane, stride)
  local queue_key = rq_key('queue', queue)
  local length, passed = call('LLEN', queue_key), {}
  local before = length > 0 and number(call('GET', key('turn', queue))) or 0

  -- From the tail, where a lane that floods the queue is found at once.
  local function walk()
    for skipped = 0, length - 1, CHUNK do
      local ids = call('LRANGE', queue_key, -skipped - CHUNK, -skipped - 1)
      for i = #ids, 1, -1 do
        local fields = call('HMGET', key('request', ids[i]), 'lane', 'turn')
        if fields[1] == lane then return math.max(number(fields[2]), before) end
        passed[#passed + 1] = {id = ids[i], turn = number(fields[2])}
      end
    end
    return before
  end

  local turn, behind = walk() + stride, 0
  while behind < #passed and passed[behind + 1].turn > turn do behind = behind + 1 end
  return turn, length - behind, behind > 0 and passed[behind].id
end

local function open_queue(request)
  save(request, {state = 'queued', queued_at = now})
  call('SADD', RQ_KEY.queues, rq_key('queue', request.queue))
  keep_open(request)
  call('PUBLISH', key('wake', request.queue), '')
end

local function leave_queue(request)
  local queue_key = rq_key('queue', request.queue)
  call('LREM', queue_key, 1, request.id)
  if call('EXISTS', queue_key) == 0 then call('DEL', key('turn', request.queue)) end
end
