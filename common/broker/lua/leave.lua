-- Removes a reader from a request's choices. Without its last one, a choice is cancelled or starts
-- its grace. All go in one call, or a worker would claim the next as soon as one freed its slot.
for _, id in ipairs(args.ids) do
  local request = load(id)
  if remove_reader(request, args.reader) then
    if request.state == 'preparing' then
      forget(request)
    elseif number(request.reader_grace) > 0 then
      await_reader(request, request.reader_grace)
    else
      cancel(request)
    end
  end
end
