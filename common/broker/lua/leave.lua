-- Removes a reader. Without its last one, a request is cancelled or starts its grace.
local request = load(args.id)
if not remove_reader(request, args.reader) then return end
if request.state == 'preparing' then
  forget(request)
elseif number(request.reader_grace) > 0 then
  await_reader(request, request.reader_grace)
else
  cancel(request)
end
