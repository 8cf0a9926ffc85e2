// Records the microphone into a file.

const REASONS = {
  NotAllowedError: "The browser did not let this page use the microphone. Allow it in the site’s settings.",
  NotFoundError: "No microphone was found.",
};

// Returns a function that ends the recording and returns its file. `onAudio` is called as audio arrives.
export async function record(onAudio) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the microphone only over HTTPS, or on this machine as localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(REASONS[error.name] ?? "The microphone cannot be used. Another program may have it.");
  });
  const recorder = new MediaRecorder(stream);
  const parts = [];
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.ondataavailable = ({ data }) => {
    parts.push(data);
    if (data.size) onAudio();
  };
  recorder.start(500);
  return async () => {
    recorder.stop();
    await stopped;
    for (const track of stream.getTracks()) track.stop();
    return new File(parts, "recording", { type: parts[0]?.type });
  };
}
