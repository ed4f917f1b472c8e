from kvrouter_loadtest.generators import DocumentShape, generate

workload = generate(DocumentShape(documents=1000), rate=20, duration=300, seed=1, arrivals="bursty")
