# gRPC's negative interop case `no_df_padding_sanity_test`: the same tiny DATA frames, unpadded.
# The call must succeed.
rules:
  - name: interop-no-df-padding
    at: response
    do:
      fragment: {size: 5}
