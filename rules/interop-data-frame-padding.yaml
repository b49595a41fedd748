# gRPC's negative interop case `data_frame_padding`: DATA frames of 5 bytes with 255 of padding.
# A client that does not give back the window that padding uses will hang. Clients on gRPC's C core, such as grpcio,
# do not support padding at all, and reset the stream with PROTOCOL_ERROR.
rules:
  - name: interop-data-frame-padding
    at: response
    do:
      fragment: {size: 5, padding: 255}
