agent:
  id: poet
  summary: Writes one line of verse on any subject.

model:
  fake_script: fake-script.json
