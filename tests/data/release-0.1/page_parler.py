import soundfile
from steadytrain.parler import ParlerTTS

model = ParlerTTS.from_pretrained("my-voice")
audio = model.speak("Hello there.", description="A calm voice speaks slowly.")
soundfile.write("hello.wav", audio, model.sampling_rate)
