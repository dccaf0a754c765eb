// Preloaded into a Node server: it listens on a free loopback port, whatever it asked for, and prints the port.
const { Server } = require("node:net");
const listen = Server.prototype.listen;
Server.prototype.listen = function () {
  return listen.call(this, 0, "127.0.0.1", () => console.log(`port ${this.address().port}`));
};
