// What the page's tabs tell each other.

const channel = new BroadcastChannel("relume.v1");

export function tellTabs(topic, detail) {
  channel.postMessage({ topic, detail });
}

export function hearTabs(topic, callback) {
  channel.addEventListener("message", ({ data }) => data.topic === topic && callback(data.detail));
}
