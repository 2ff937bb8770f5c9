# A server with CPU-only PyTorch. From the root of the checkout:
#
#   docker build -f examples/Dockerfile -t sasrec-fast .
#   docker run -p 8000:8000 -e SASREC_FAST_API_KEY -v "$PWD/shop:/shop:ro" sasrec-fast model --items items.csv
#
# Mount the folder around the model, not the model's own: retraining puts a new folder in its place.

FROM python:3.12 AS build
RUN python -m venv /venv && /venv/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY kernels kernels
COPY sasrec_fast sasrec_fast
RUN /venv/bin/pip install ".[serve]"

FROM python:3.12-slim
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH
RUN sasrec-fast doctor
USER nobody
WORKDIR /shop
EXPOSE 8000
ENTRYPOINT ["sasrec-fast", "serve", "--host", "0.0.0.0"]
CMD ["model"]
