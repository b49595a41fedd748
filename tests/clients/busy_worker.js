// node busy_worker.js HOST:PORT PREFIX
// npm's etcd3 with its defaults: watches PREFIXw/, holds a 4 s lease, and writes twice a second for 30 s.
const { Etcd3 } = require('etcd3');

const [hosts, prefix] = process.argv.slice(2);
const client = new Etcd3({ hosts });
const say = (event, more) => console.log(JSON.stringify({ event, ...more }));

(async () => {
  const watch = await client.watch().prefix(`${prefix}w/`).create();
  watch.on('put', (kv) => say('saw', { revision: kv.mod_revision }));
  watch.on('error', (error) => say('watch-failed', { error: error.message }));

  const lease = client.lease(4);
  lease.on('lost', (error) => say('lease-lost', { error: error.message }));
  await lease.put(`${prefix}lease`).value('x');

  for (let n = 0; n < 60; n++) {
    await client.put(`${prefix}c/${n}`).value('x').then(
      () => say('wrote', { n }),
      (error) => say('write-failed', { n, error: error.message }),
    );
    await new Promise((done) => setTimeout(done, 500));
  }
  process.exit(0);
})();
