// Live captions: sends a microphone's sound to the server's WebSocket, and hears back what was said.
import { realtimeSocket } from "./api.js";

const MAX_UNSENT_BYTES = 8 << 20;

function base64Of(samples) {
  const integers = Int16Array.from(samples, (sample) => Math.max(-1, Math.min(1, sample)) * 32767);
  return btoa(String.fromCharCode(...new Uint8Array(integers.buffer)));
}

// Calls `onText` with each utterance, and returns a function that ends it. The recording is
// transcribed whole afterwards, so a failure here loses only the captions.
export function captioned(stream, transcription, onText) {
  const context = new AudioContext();
  const socket = realtimeSocket();
  const send = (event) => socket.readyState === WebSocket.OPEN && socket.bufferedAmount < MAX_UNSENT_BYTES && socket.send(JSON.stringify(event));
  let isEnded = false;
  socket.onopen = async () => {
    const input = { format: { type: "audio/pcm", rate: context.sampleRate }, transcription };
    send({ type: "session.update", session: { type: "transcription", audio: { input } } });
    await context.audioWorklet.addModule("page/samples.js");
    const tap = new AudioWorkletNode(context, "samples", { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" });
    tap.port.onmessage = ({ data }) => send({ type: "input_audio_buffer.append", audio: base64Of(data) });
    context.createMediaStreamSource(stream).connect(tap);
  };
  socket.onmessage = ({ data }) => {
    const { transcript, type } = JSON.parse(data);
    if (type === "error") socket.close();
    if (transcript && !isEnded) onText(transcript);
  };
  return () => {
    isEnded = true;
    socket.close();
    context.close();
  };
}
