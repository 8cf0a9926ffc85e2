// An audio worklet that posts its input's samples, about ten times a second.
class Samples extends AudioWorkletProcessor {
  #held = [];

  process([[channel = []]]) {
    this.#held.push(...channel);
    if (this.#held.length >= sampleRate / 10) this.port.postMessage(this.#held.splice(0));
    return true;
  }
}

registerProcessor("samples", Samples);
