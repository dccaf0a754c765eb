// Preloaded into the suite, whose mocks would otherwise listen on every interface.
// They read their port at once, and `listen` with a host binds later, so the step beneath it is wrapped.
const { Server } = require("node:net");
const bind = Server.prototype._listen2;
if (!bind) throw new Error("this Node binds in another way, so the mocks cannot be kept to loopback");
Server.prototype._listen2 = function (_address, port, _family, ...rest) {
  return bind.call(this, "127.0.0.1", port, 4, ...rest);
};
