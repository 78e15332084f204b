"""HTTP APIs over one engine, a chat page, and their deployment on Ray.

- `app`, `process`, `routing`: the application, running it until a signal, and how an API declares its routes.
- `listing`, `cards`, `catalog`, `loading`, `served`: the models, from the operator's names to those in memory.
- `auth`, `origins`, `limits`, `metrics`, `errors`: who may ask, for how much, what is counted, and what fails.
- `connection`, `transport`, `responses`: HTTP, from a connection's first byte to an answer's last.
- `bodies`, `fields`, `json_size`, `unknown_fields`: reading a body by its schema.
- `budget`, `preparation`, `pictures`: the memory that requests hold, and the worker threads.
- `engine_loop`, `exchange`, `exchanges`: an engine's thread, and the HTTP requests under way.
- `generation`, `chat`, `raw_prompts`, `sampling`: generating in any API. An API turns a body into a `Generation`, with
  a `ResponseWriter` for its own shapes.
- `pooling`, `retrieval`: the same for vectors and scores, whose body becomes a `Pooling`.
- `apis/`: a folder for each API. `openai_errors` has the error object that two of them share.
- `cluster/`: Ray. `page/`: the chat page.
"""
