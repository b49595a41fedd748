#!/usr/bin/env node
// A grpc-js server for test.Service, raw bytes in and out. It prints {event: "listening"} once it is.
//
//   node server.js --host 127.0.0.1:12379 [--options JSON]
//
// Echo, Sized and Quiet are as in tests/support/grpc_service.py. The other methods are each broken in one way.
'use strict';
const { parseArgs } = require('node:util');
const grpc = require('@grpc/grpc-js');

const { values: opt } = parseArgs({ options: { host: { type: 'string' }, options: { type: 'string', default: '{}' } } });
const same = (bytes) => bytes;
const broken = () => { throw new Error('broken'); };
const echo = (call, reply) => reply(null, call.request);

const methods = {
  Echo: { handler: echo },
  Sized: { handler: (call, reply) => reply(null, Buffer.alloc(Number(call.request), 'x')) },
  Quiet: { handler: (call) => call.write(call.request), responseStream: true },
  Unwritten: {},
  Throws: { handler: broken },
  Unreadable: { handler: echo, requestDeserialize: broken },
  Unwritable: { handler: echo, responseSerialize: broken },
};

const server = new grpc.Server(JSON.parse(opt.options));
for (const [name, { handler, ...own }] of Object.entries(methods)) {
  const method = { path: `/test.Service/${name}`, requestDeserialize: same, responseSerialize: same, ...own };
  server.addService({ [name]: method }, { [name]: handler });
}
server.bindAsync(opt.host, grpc.ServerCredentials.createInsecure(), (err) => {
  if (err) throw err;
  console.log(JSON.stringify({ event: 'listening' }));
});
