-- Gives HAProxy the converter `lua.purpose`, which turns a token's hash into the token's purpose.
local path = os.getenv("GUARD_FOLDER") .. "/hashes"
local purposes = {}

local function read_hashes()
    local file = io.open(path)
    if not file then return end
    local text = file:read("a")
    file:close()
    local found = {}
    for purpose, hash in text:gmatch("(%l+) (%x+)") do found[hash] = purpose end
    purposes = found
end

read_hashes()
-- The kubelet replaces the file when its ConfigMap changes.
core.register_task(function()
    while true do
        core.msleep(500)
        pcall(read_hashes)
    end
end)
core.register_converters("purpose", function(hash) return purposes[hash] or "" end)
